package zmtp

import (
	"errors"
	"net"
	"strconv"
	"strings"
)

// An Endpoint is a socket's address: a TCP host and port, or the path of a
// Unix socket. The zero Endpoint is no address.
type Endpoint struct {
	Host string // "*" stands for every interface.
	Port int
	Path string
}

// ParseEndpoint reads "tcp://HOST:PORT" or "ipc://PATH". Its errors do not
// repeat the text.
func ParseEndpoint(text string) (Endpoint, error) {
	scheme, address, _ := strings.Cut(text, "://")
	if scheme == "ipc" && address != "" {
		return Endpoint{Path: address}, nil
	}
	host, port, err := net.SplitHostPort(address)
	if scheme != "tcp" || err != nil || host == "" || strings.ContainsAny(host, "@/ ") {
		return Endpoint{}, errors.New("want tcp://HOST:PORT or ipc://PATH")
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return Endpoint{}, errors.New("want a port from 1 to 65535")
	}
	return Endpoint{Host: host, Port: int(number)}, nil
}

// IsZero reports whether e is no address.
func (e Endpoint) IsZero() bool { return e == Endpoint{} }

// String returns the form that ParseEndpoint reads, or "" for no address.
func (e Endpoint) String() string {
	switch {
	case e.IsZero():
		return ""
	case e.Path != "":
		return "ipc://" + e.Path
	}
	return "tcp://" + net.JoinHostPort(e.Host, strconv.Itoa(e.Port))
}

// netAddress returns the endpoint in the terms of package net.
func (e Endpoint) netAddress() (network, address string) {
	if e.Path != "" {
		return "unix", e.Path
	}
	return "tcp", net.JoinHostPort(strings.TrimPrefix(e.Host, "*"), strconv.Itoa(e.Port))
}
