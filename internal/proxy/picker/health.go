package picker

import (
	"time"

	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/proxy/picker/rpc"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// watchTick is how often a watcher's status is looked at.
const watchTick = 100 * time.Millisecond

// health gives the front door's /live and /health in gRPC's health protocol, once or at every change.
func (s *Server) health(call *rpc.Call) error {
	var req health.HealthCheckRequest
	if err := receive(call.Context, call, &req); err != nil {
		return err
	}
	once := call.Method == health.Health_Check_FullMethodName
	for last := health.HealthCheckResponse_UNKNOWN; ; {
		leaving, now := call.Leaving(), s.status(req.Service)
		if once && now == health.HealthCheckResponse_SERVICE_UNKNOWN {
			return status.Errorf(codes.NotFound, "there is no service %.100q", req.Service)
		}
		if now != last {
			if err := send(call.Context, call, &health.HealthCheckResponse{Status: now}); err != nil || once {
				return err
			}
		}
		if last = now; leaving || !pause.For(call.Context, watchTick) {
			return status.Error(codes.Unavailable, "the picker is shutting down")
		}
	}
}

func (s *Server) status(service string) health.HealthCheckResponse_ServingStatus {
	switch service {
	case "liveness":
		return health.HealthCheckResponse_SERVING
	case "", "readiness", extproc.ExternalProcessor_ServiceDesc.ServiceName:
		if s.proxy.Ready() {
			return health.HealthCheckResponse_SERVING
		}
		return health.HealthCheckResponse_NOT_SERVING
	}
	return health.HealthCheckResponse_SERVICE_UNKNOWN
}
