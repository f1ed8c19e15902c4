"""`predict_table`: one row of a table for each row of the data."""
