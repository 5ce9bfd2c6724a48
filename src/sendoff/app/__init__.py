"""The application API: App, tasks, exchanges, handles and the producer behind them."""
