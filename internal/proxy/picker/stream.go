package picker

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	envoy "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/proto"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/proxy/picker/rpc"
)

// pieceSize is the most of a request's body that goes back in one message. Gateways bound their messages.
const pieceSize = 62 << 10

var (
	errOutOfOrder = errors.New("the gateway sent a message out of order")
	errCut        = errors.New("the picker has cut the reply")
)

// A stream is one request's messages. The gateway sends the headers and the body without waiting, and passes
// on only what comes back: the headers' answer with the destination, and then the body. The reply goes likewise.
type stream struct {
	server *Server
	call   *rpc.Call
	first  *extproc.ProcessingRequest
	subset proxy.Subset
	// sidecar lists the client's headers for which steersSidecar holds.
	sidecar []string

	// bodyCtx ends when the request's body has taken too long, and unread is what is left of its latest piece.
	bodyCtx                      context.Context
	unread                       []byte
	hasBody, bodyEnded, trailers bool

	// replyEnds says that the reply has no body, and replying that the gateway has passed its head on.
	replyEnds, replying bool
	// ended says that the gateway has all of an answer.
	ended bool

	// These are the router's own answer.
	header http.Header
	status int
	answer []byte
}

// process is a request's life. An error makes the gateway fail it, where a clean end could lose part of a reply unnoticed.
func (s *Server) process(c *rpc.Call) error {
	ctx := c.Context
	st := &stream{server: s, call: c, first: new(extproc.ProcessingRequest), header: http.Header{}}
	var cancel context.CancelFunc
	st.bodyCtx, cancel = context.WithTimeout(ctx, access.RequestTimeout)
	defer cancel()
	if err := receive(st.bodyCtx, c, st.first); err != nil {
		return err
	}
	r := st.request().WithContext(ctx)
	r.RemoteAddr = c.Client
	s.proxy.Refer(st, r)
	switch {
	case st.ended:
		return nil
	case st.first.ObservabilityMode: // The gateway ignores answers.
		return errors.New(string(st.answer))
	case st.replying && len(st.answer) > 0:
		return c.Send(ctx, replySide.appendPiece(nil, st.answer, true))
	case st.replying || st.status == 0:
		return errCut
	}
	return send(ctx, c, &extproc.ProcessingResponse{Response: &extproc.ProcessingResponse_ImmediateResponse{ImmediateResponse: &extproc.ImmediateResponse{
		Status: &envoy.HttpStatus{Code: envoy.StatusCode(st.status)}, Headers: mutation(st.header), Body: st.answer, Details: "stoker",
	}}})
}

// request returns what the first message describes. If that is not a request's headers, Check refuses it.
func (s *stream) request() *http.Request {
	headers := s.first.GetRequestHeaders()
	header := readHeaders(headers)
	r := &http.Request{Method: header.Get(":method"), Host: header.Get(":authority"), Header: header, Body: io.NopCloser(s), ProtoMajor: 1, ProtoMinor: 1}
	var err error
	r.URL, err = url.ParseRequestURI(header.Get(":path"))
	if err != nil {
		r.URL = &url.URL{Path: "/"}
	}
	s.hasBody, s.bodyEnded = !headers.GetEndOfStream(), headers.GetEndOfStream()
	r.ContentLength, err = strconv.ParseInt(header.Get("Content-Length"), 10, 64)
	if err != nil || r.ContentLength < 0 {
		r.ContentLength = -1
	}
	for name := range header {
		if strings.HasPrefix(name, ":") {
			delete(header, name)
		} else if steersSidecar(name) {
			s.sidecar = append(s.sidecar, name)
		}
	}
	for _, name := range slices.Backward(fairnessHeaders[:]) {
		if tenant := header.Get(name); tenant != "" {
			header.Set(proxy.TenantHeader, tenant)
		}
	}
	s.subset = readSubset(metadata(s.first, subsetSpace, subsetKey))
	return r
}

func receive(ctx context.Context, call *rpc.Call, message proto.Message) error {
	data, err := call.Receive(ctx)
	if err != nil {
		return err
	}
	return proto.Unmarshal(data, message)
}

func send(ctx context.Context, call *rpc.Call, message proto.Message) error {
	data, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return call.Send(ctx, data)
}

func (s *stream) Header() http.Header    { return s.header }
func (s *stream) WriteHeader(status int) { s.status = status }
func (s *stream) Subset() proxy.Subset   { return s.subset }

func (s *stream) Write(data []byte) (int, error) {
	s.answer = append(s.answer, data...)
	return len(data), nil
}

// Read reads the request's body.
func (s *stream) Read(b []byte) (int, error) {
	for len(s.unread) == 0 {
		if s.bodyEnded {
			return 0, io.EOF
		}
		if err := s.nextPiece(s.bodyCtx); errors.Is(err, context.DeadlineExceeded) {
			return 0, os.ErrDeadlineExceeded
		} else if err != nil {
			return 0, err
		}
	}
	n := copy(b, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *stream) nextPiece(ctx context.Context) error {
	data, err := s.call.Receive(ctx)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	var isPiece bool
	s.unread, s.bodyEnded, isPiece = requestSide.readPiece(data)
	if isPiece {
		return nil
	}
	var message extproc.ProcessingRequest
	if proto.Unmarshal(data, &message) != nil || message.GetRequestTrailers() == nil {
		return errOutOfOrder
	}
	s.bodyEnded, s.trailers = true, true
	return nil
}

func (s *stream) Send(ctx context.Context, order *proxy.Order) error {
	s.unread = nil // It would keep the last message for as long as the reply runs.
	endpoints := make([]string, len(order.Endpoints))
	for i, endpoint := range order.Endpoints {
		endpoints[i] = endpoint.String()
	}
	destination := strings.Join(endpoints, ",")
	order.Header.Set(destinationKey, destination)
	for _, name := range s.sidecar {
		order.Header[name] = nil
	}
	err := send(ctx, s.call, &extproc.ProcessingResponse{
		DynamicMetadata: destinationMetadata(destination),
		Response: &extproc.ProcessingResponse_RequestHeaders{RequestHeaders: &extproc.HeadersResponse{
			Response: &extproc.CommonResponse{HeaderMutation: mutation(order.Header), ClearRouteCache: true},
		}},
	})
	var message []byte
	for body, more := order.Body, s.hasBody; more && err == nil; {
		piece := body[:min(len(body), pieceSize)]
		body, more = body[len(piece):], len(body) > len(piece)
		message = requestSide.appendPiece(message[:0], piece, !more && !s.trailers)
		err = s.call.Send(ctx, message)
	}
	if err == nil && s.trailers {
		err = send(ctx, s.call, &extproc.ProcessingResponse{Response: &extproc.ProcessingResponse_RequestTrailers{RequestTrailers: &extproc.TrailersResponse{}}})
	}
	return err
}

func (s *stream) Await(ctx context.Context) (*proxy.Head, error) {
	var message extproc.ProcessingRequest
	if err := receive(ctx, s.call, &message); err != nil {
		return nil, err
	}
	headers := message.GetResponseHeaders()
	if headers == nil {
		s.replying = true
		return nil, s.wrong("response_header_mode", "SKIP", "SEND")
	}
	s.replyEnds = headers.EndOfStream
	head := &proxy.Head{Header: readHeaders(headers), Served: readEndpoint(metadata(&message, lbSpace, servedKey).GetStringValue())}
	head.Status, _ = strconv.Atoi(head.Header.Get(":status"))
	if head.Status < 100 || head.Status > 599 {
		head.Status = http.StatusBadGateway
	}
	return head, nil
}

func (s *stream) Relay(ctx context.Context, see func(piece []byte, last bool)) error {
	if s.replyEnds {
		see(nil, true)
	}
	s.replying = true
	err := send(ctx, s.call, &extproc.ProcessingResponse{Response: &extproc.ProcessingResponse_ResponseHeaders{ResponseHeaders: &extproc.HeadersResponse{
		Response: &extproc.CommonResponse{HeaderMutation: mutation(s.header)},
	}}})
	if err != nil || s.replyEnds {
		s.ended = err == nil
		return err
	}
	err = s.call.Answer(ctx, func(dst, message []byte) (answer []byte, more bool) {
		piece, last, isPiece := replySide.readPiece(message)
		if isPiece {
			see(piece, last)
			s.ended = last
			return replySide.appendPiece(dst, piece, last), !last
		}
		var other extproc.ProcessingRequest
		s.ended = proto.Unmarshal(message, &other) == nil && other.GetResponseTrailers() != nil
		if !s.ended {
			return dst, false
		}
		see(nil, true)
		answer, _ = proto.MarshalOptions{}.MarshalAppend(dst, &extproc.ProcessingResponse{
			Response: &extproc.ProcessingResponse_ResponseTrailers{ResponseTrailers: &extproc.TrailersResponse{}},
		})
		return answer, false
	})
	if err == nil && !s.ended {
		return errOutOfOrder
	}
	s.ended = err == nil
	return err
}
