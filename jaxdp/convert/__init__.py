"""Models from other libraries' formats, and from other kinds of model."""
