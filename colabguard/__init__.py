"""ColabGuard: `%load_ext colabguard`, then put `%%guard` on a cell."""
