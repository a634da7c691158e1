"""The site: settings, the Celery app, the command line and the ways in and out."""
