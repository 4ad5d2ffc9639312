"""The front end of the original ZNN: its `.cfg` and `.spec` files, translated to native settings."""
