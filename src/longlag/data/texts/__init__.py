"""Tables, files and folders taken as texts with labels."""
