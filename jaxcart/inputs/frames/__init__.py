"""Reading data frames: whole through narwhals, or column by column through their own library."""
