"""The only part of raynas that uses Ray's runtime."""
