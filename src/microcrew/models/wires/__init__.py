"""One module for each format. Each has `encode`, `decode`, and a `Stream` that assembles a streamed body."""
