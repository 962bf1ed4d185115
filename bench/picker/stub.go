package main

import (
	"crypto/tls"
	"net"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
)

// A stub is the least that a picker on gRPC's Go library can do. It takes the engines in turn, and passes every piece on unread.
type stub struct {
	extproc.UnimplementedExternalProcessorServer
	engines chan string
}

func serveStub(address string, engines []string) error {
	certificate, err := access.SelfSigned()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	s := stub{engines: make(chan string, len(engines))}
	for _, engine := range engines {
		s.engines <- engine
	}
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{certificate}})))
	extproc.RegisterExternalProcessorServer(server, s)
	return server.Serve(listener)
}

func (s stub) Process(stream extproc.ExternalProcessor_ProcessServer) error {
	echo := func(body *extproc.HttpBody) *extproc.BodyResponse {
		piece := &extproc.BodyMutation_StreamedResponse{StreamedResponse: &extproc.StreamedBodyResponse{Body: body.Body, EndOfStream: body.EndOfStream}}
		return &extproc.BodyResponse{Response: &extproc.CommonResponse{BodyMutation: &extproc.BodyMutation{Mutation: piece}}}
	}
	for {
		message, err := stream.Recv()
		if err != nil {
			return nil
		}
		var answer extproc.ProcessingResponse
		switch m := message.Request.(type) {
		case *extproc.ProcessingRequest_RequestHeaders:
			engine := <-s.engines
			s.engines <- engine
			header := &core.HeaderValueOption{Header: &core.HeaderValue{Key: envoytest.Destination, RawValue: []byte(engine)}}
			answer.Response = &extproc.ProcessingResponse_RequestHeaders{RequestHeaders: &extproc.HeadersResponse{
				Response: &extproc.CommonResponse{HeaderMutation: &extproc.HeaderMutation{SetHeaders: []*core.HeaderValueOption{header}}},
			}}
		case *extproc.ProcessingRequest_RequestBody:
			answer.Response = &extproc.ProcessingResponse_RequestBody{RequestBody: echo(m.RequestBody)}
		case *extproc.ProcessingRequest_ResponseHeaders:
			answer.Response = &extproc.ProcessingResponse_ResponseHeaders{ResponseHeaders: &extproc.HeadersResponse{}}
		case *extproc.ProcessingRequest_ResponseBody:
			answer.Response = &extproc.ProcessingResponse_ResponseBody{ResponseBody: echo(m.ResponseBody)}
		}
		if err := stream.Send(&answer); err != nil {
			return err
		}
	}
}
