FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 LITESTAR_APP=app:create_app
WORKDIR /srv

# The wheel is built from a checkout into wheels/, as docs/cloud.md shows.
COPY wheels/ wheels/
RUN pip install --no-cache-dir "$(ls wheels/litestar_queues-*.whl)[gcp]" uvicorn

COPY app.py .
USER nobody

# The Cloud Run Job uses this image too, with the command `litestar queues run-job`.
# Cloud Run kills an instance 10 s after SIGTERM: the last 4 s are for handing unfinished jobs back.
CMD ["sh", "-c", "exec uvicorn --factory app:create_app --host 0.0.0.0 --port ${PORT:-8080} --timeout-graceful-shutdown 6"]
