"""Turning the data that people have into feeds.

`source.open_data` takes it through four steps, once each: `find` picks a reader and its files, one of the `readers`
decodes them into items, `batch` samples and groups the items, and `conform` checks each batch against the model.
"""
