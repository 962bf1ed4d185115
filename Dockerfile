# docker build --build-arg VERSION="$(git describe --tags --always)" --tag stoker .
FROM --platform=$BUILDPLATFORM golang:1.27.3 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=devel
RUN go run ./scripts/archive -version "$VERSION" -out /dist "linux/$TARGETARCH" \
    && mkdir -p /image/usr/bin /image/usr/share/doc/stoker /image/etc/ssl/certs /empty \
    && tar -xzf /dist/*.tar.gz -C /image/usr/share/doc/stoker --strip-components 1 \
    && mv /image/usr/share/doc/stoker/stoker /image/usr/bin \
    && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs

FROM scratch
COPY --from=build /image /
# Tokenizers from the hub are kept under HOME.
COPY --from=build --chown=65532:65532 /empty /var/lib/stoker
ENV HOME=/var/lib/stoker PATH=/usr/bin
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["stoker"]
CMD ["serve", "--listen=:8080"]
