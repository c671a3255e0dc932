"""Tables in files, as spreadsheets save them."""
