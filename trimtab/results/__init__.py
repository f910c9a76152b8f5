"""What each command found, as tables and sentences. The terminal prints them, and the report reuses them."""
