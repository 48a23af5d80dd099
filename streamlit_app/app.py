"""The dashboard's entry point.

`streamlit run` imports it once to find the ASGI app, and then runs it on every interaction.
"""

import streamlit as st

if __name__ == "__main__":
    from streamlit_app.page_layout import show_app

    show_app()
else:
    from starlette.middleware import Middleware

    from streamlit_app import job_polling
    from streamlit_app.authentication import AuthenticationMiddleware
    from trainer.utils.bootstrap import ignore_decoder_warnings

    ignore_decoder_warnings()
    middleware = [Middleware(AuthenticationMiddleware)]
    app = st.App(__file__, routes=[job_polling.make_route()], middleware=middleware)
