# The server, on the CPU. docs/install.md says how to run it.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/quantkit/bin:$PATH

FROM base AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
# PyPI's torch would bring CUDA. This index lacks most other packages, so its dependencies come later.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN python -m venv /opt/quantkit \
    && /opt/quantkit/bin/pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && rm -rf /opt/quantkit/lib/python*/site-packages/torch/include /opt/quantkit/lib/python*/site-packages/torch/test
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

FROM base
# Process 1 ignores any signal that it has no handler for, such as the second that stops the server
# at once. So tini is process 1, and passes them on.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --no-create-home quantkit \
    && install --directory --mode 1777 /cache
COPY --from=build /opt/quantkit /opt/quantkit
# Downloads go here. Any user may write to it, so that `docker run --user` works.
ENV HOME=/cache XDG_CACHE_HOME=/cache
VOLUME /cache
WORKDIR /cache
USER 10001
EXPOSE 8000
# The port opens once the model is downloaded and loaded. Unlike urllib, http.client takes no proxy.
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s CMD ["python", "-I", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "quantkit", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
