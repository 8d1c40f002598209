# From the repository's root: docker build -f docker/Dockerfile -t feedline .
# BASE needs the trainer's version of Python, with venv.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG EXTRAS=metrics
COPY . /source
RUN python3 -m venv /opt/feedline \
    && /opt/feedline/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
# It asks the service at FEEDLINE_ADDRESS, or else the one in this container.
HEALTHCHECK --interval=30s --timeout=10s --start-period=10s CMD ["feedline", "status"]
ENTRYPOINT ["feedline"]
CMD ["serve"]
