package picker

import (
	"context"
	"time"

	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// watchTick is how often a watcher's status is looked at.
const watchTick = 100 * time.Millisecond

// A healthServer gives the front door's /live and /health in gRPC's health protocol.
type healthServer struct {
	health.UnimplementedHealthServer
	*Server
}

func (h healthServer) status(service string) health.HealthCheckResponse_ServingStatus {
	switch service {
	case "liveness":
		return health.HealthCheckResponse_SERVING
	case "", "readiness", extproc.ExternalProcessor_ServiceDesc.ServiceName:
		if h.proxy.Ready() {
			return health.HealthCheckResponse_SERVING
		}
		return health.HealthCheckResponse_NOT_SERVING
	}
	return health.HealthCheckResponse_SERVICE_UNKNOWN
}

func (h healthServer) Check(_ context.Context, req *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	if s := h.status(req.Service); s != health.HealthCheckResponse_SERVICE_UNKNOWN {
		return &health.HealthCheckResponse{Status: s}, nil
	}
	return nil, status.Errorf(codes.NotFound, "there is no service %.100q", req.Service)
}

func (h healthServer) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	for last := health.HealthCheckResponse_UNKNOWN; ; {
		if s := h.status(req.Service); s != last {
			if err := stream.Send(&health.HealthCheckResponse{Status: s}); err != nil {
				return err
			}
			last = s
		}
		if h.leaving.Err() != nil || !pause.For(stream.Context(), watchTick) {
			return status.Error(codes.Unavailable, "the picker is shutting down")
		}
	}
}
