"""The base class, fixtures and decorators that test suites written for the card import."""
