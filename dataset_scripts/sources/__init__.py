"""One reader per source. Each `read(path, **options)` returns a `Source` for the writer."""
