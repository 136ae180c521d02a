"""The probe of a whole model: its own `forward`, with each recurrent layer taken over."""
