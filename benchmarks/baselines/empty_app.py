"""A Streamlit app that does nothing but, if the URL asks, draw a slider and one chart."""

import streamlit as st

if st.query_params.get("chart"):
    value = st.slider("Value", 0, 100)
    st.bar_chart({"value": [value, 50, 100]})
st.write("Ready")
