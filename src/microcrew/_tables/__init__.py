"""Running a crew over a table, and tables in files as spreadsheets save them."""
