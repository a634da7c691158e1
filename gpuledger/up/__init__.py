"""`gpuledger up`: the web server, and Celery's worker and beat, as threads of one process."""
