"""Device selection and numerical kernels shared by inference and training."""
