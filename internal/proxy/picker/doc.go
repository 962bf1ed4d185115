package picker

// The health services "readiness" and "envoy.service.ext_proc.v3.ExternalProcessor" follow the front door's
// /health, and "liveness" succeeds while the process runs. A client's own x-gateway-destination-endpoint is
// overwritten, and llm-d's headers that name a prefiller or an encoder are removed. An objective that the
// rules lack, or that the key may not choose, is ignored. A request that is shed gets 429, with Retry-After
// and x-llm-d-request-dropped-reason.
