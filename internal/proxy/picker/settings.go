package picker

import (
	"context"
	"errors"
	"fmt"
	"time"

	filter "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"

	"github.com/stoker-llm/stoker/internal/proxy"
)

const (
	// firstPieceTimeout is how long a gateway that does not state its modes may take to begin a body.
	firstPieceTimeout = 3 * time.Second
	// complaintGap is the least seconds between two log lines about gateways' settings.
	complaintGap = 10

	fullDuplex = "FULL_DUPLEX_STREAMED"
)

// Check finds the gateway's wrong settings, as far as they show before a request is sent.
func (s *stream) Check(ctx context.Context) error {
	switch modes := s.first.ProtocolConfig; {
	case s.first.ObservabilityMode:
		return s.wrong("observability_mode", "on", "off")
	case modes != nil && modes.RequestBodyMode != filter.ProcessingMode_FULL_DUPLEX_STREAMED:
		return s.wrong("request_body_mode", modes.RequestBodyMode.String(), fullDuplex)
	case modes != nil && modes.ResponseBodyMode != filter.ProcessingMode_FULL_DUPLEX_STREAMED:
		return s.wrong("response_body_mode", modes.ResponseBodyMode.String(), fullDuplex)
	case s.first.GetRequestHeaders() == nil:
		return s.wrong("request_header_mode", "SKIP", "SEND")
	case modes != nil || s.bodyEnded:
		return nil
	}
	// In any other mode, the gateway waits for an answer to the headers before it sends the body, if it ever does.
	ctx, cancel := context.WithTimeout(ctx, firstPieceTimeout)
	defer cancel()
	err := s.nextPiece(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return s.wrong("request_body_mode", fmt.Sprintf("a mode that sent no body within %v", firstPieceTimeout), fullDuplex)
	}
	return err
}

// wrong logs and returns the error for a setting.
func (s *stream) wrong(setting, is, wanted string) error {
	err := proxy.SettingError(fmt.Sprintf("the gateway's ext_proc filter has %s set to %s, and the picker needs %s", setting, is, wanted))
	s.server.complain(err.Error())
	return err
}

func (s *Server) wrongTLS(gatewayUsesIt bool) {
	if gatewayUsesIt {
		s.complain("a gateway has connected to the picker with TLS, which --picker-plaintext switches off")
	} else {
		s.complain("a gateway has connected to the picker without TLS; switch that on in the gateway, or give --picker-plaintext")
	}
}

func (s *Server) complain(message string) {
	now, last := time.Now().Unix(), s.complainedAt.Load()
	if now-last >= complaintGap && s.complainedAt.CompareAndSwap(last, now) {
		s.proxy.Log.Error(message)
	}
}
