"""The probe of one recurrent layer: its steps forwards, and its gradient backwards."""
