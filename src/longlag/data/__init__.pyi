from .generated import Generated as Generated
