"""Acting in other schedulers: taking bad cards out of service, and the outbox of such actions."""
