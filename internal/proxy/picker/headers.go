package picker

import (
	"cmp"
	"net/http"
	"net/netip"
	"strings"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/stoker-llm/stoker/internal/proxy"
)

// The protocol's names, in headers and in Envoy's metadata.
const (
	destinationKey = "x-gateway-destination-endpoint"
	servedKey      = destinationKey + "-served"
	subsetKey      = destinationKey + "-subset"
	lbSpace        = "envoy.lb"
	subsetSpace    = "envoy.lb.subset_hint"
)

// fairnessHeaders name a request's tenant for llm-d: the present name, and the older.
var fairnessHeaders = [2]string{"X-Llm-D-Inference-Fairness-Id", "X-Gateway-Inference-Fairness-Id"}

// steersSidecar reports whether a header names a host for llm-d's sidecar to call. Only a picker may send those.
func steersSidecar(name string) bool {
	name = strings.ToLower(name)
	return strings.HasPrefix(name, "x-") && (strings.HasSuffix(name, "-host-port") || strings.HasSuffix(name, "-hosts-ports"))
}

// readHeaders returns a message's headers. Pseudo-headers such as ":path" are among them.
func readHeaders(message *extproc.HttpHeaders) http.Header {
	header := make(http.Header, len(message.GetHeaders().GetHeaders()))
	for _, h := range message.GetHeaders().GetHeaders() {
		header.Add(h.Key, cmp.Or(string(h.RawValue), h.Value))
	}
	return header
}

// mutation sets each header to its first value, and removes those that have none.
func mutation(header http.Header) *extproc.HeaderMutation {
	m := &extproc.HeaderMutation{}
	for name, values := range header {
		if name = strings.ToLower(name); len(values) == 0 {
			m.RemoveHeaders = append(m.RemoveHeaders, name)
		} else {
			m.SetHeaders = append(m.SetHeaders, &core.HeaderValueOption{
				Header: &core.HeaderValue{Key: name, RawValue: []byte(values[0])}, AppendAction: core.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD,
			})
		}
	}
	return m
}

func metadata(message *extproc.ProcessingRequest, space, key string) *structpb.Value {
	return message.GetMetadataContext().GetFilterMetadata()[space].GetFields()[key]
}

// readSubset takes a list or a text with commas, of addresses with a port or without. What it cannot read allows nothing.
func readSubset(hint *structpb.Value) proxy.Subset {
	if hint == nil {
		return nil
	}
	items := hint.GetListValue().GetValues()
	if items == nil {
		items = []*structpb.Value{hint}
	}
	subset := make(proxy.Subset, len(items))
	for _, item := range items {
		for text := range strings.SplitSeq(item.GetStringValue(), ",") {
			if endpoint := readEndpoint(text); endpoint.IsValid() {
				subset[endpoint] = true
			}
		}
	}
	return subset
}

// readEndpoint gives a bare address port 0.
func readEndpoint(text string) netip.AddrPort {
	text = strings.TrimSpace(text)
	endpoint, err := netip.ParseAddrPort(text)
	if err != nil {
		address, _ := netip.ParseAddr(strings.Trim(text, "[]"))
		return netip.AddrPortFrom(address.Unmap(), 0)
	}
	return netip.AddrPortFrom(endpoint.Addr().Unmap(), endpoint.Port())
}

func destinationMetadata(endpoints string) *structpb.Struct {
	inner := &structpb.Struct{Fields: map[string]*structpb.Value{destinationKey: structpb.NewStringValue(endpoints)}}
	return &structpb.Struct{Fields: map[string]*structpb.Value{lbSpace: structpb.NewStructValue(inner)}}
}
