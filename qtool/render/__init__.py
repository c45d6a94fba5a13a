"""Reports as terminal text, Markdown and HTML. Nothing here measures anything."""
