"""The constants that decide a verdict, each with its source."""
