"""Pages, tables and the terminal. Every file goes through `folder.write_files`."""
