"""Bytes -> Trace: decompression, chunking, repair and vendor dialects."""
