FROM mambaorg/micromamba:2.3.2 AS micromamba

FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends binutils ca-certificates gcc libc6-dev
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY pyproject.toml README.md LICENSE /source/
COPY supervisor /source/supervisor
COPY slurm /source/slurm
COPY image /source/image
RUN bash /source/image/build.sh /image

FROM debian:12-slim
COPY --from=build /image /
ENV SSL_CERT_FILE=/opt/stallwatch/runtime/ssl/cacert.pem
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/stallwatch"]
