ARG BUILDER_IMAGE=docker.io/library/rust:1.100-bookworm
# glibc and CA certificates, and no shell.
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILDER_IMAGE} AS builder
ARG CARGO_PROFILE=release
WORKDIR /src
COPY . .
RUN cargo build --locked --profile "$CARGO_PROFILE" --bin pulse \
    && folder=$(test "$CARGO_PROFILE" = dev && echo debug || echo "$CARGO_PROFILE") \
    && install -m 755 "${CARGO_TARGET_DIR:-target}/$folder/pulse" /pulse

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="pulse-operator" \
      org.opencontainers.image.description="Durable pub/sub on MongoDB: the operator and its workers" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=builder /pulse /usr/local/bin/pulse
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["pulse"]
CMD ["worker"]
