"""One module per page, with a function `show_page`, and modules for sections of pages."""
