package routers

import (
	"io"
	"net"
	"strings"
)

// bareVariable makes a benchmark's own program the bare relay. It holds the address to listen on, and then the engines' URLs.
const bareVariable = "BENCH_BARE_RELAY"

// relayBare deals connections to the engines in turn, and copies their bytes both ways.
func relayBare(address string, engines []string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for i := 0; ; i++ {
		client, err := listener.Accept()
		if err != nil {
			return err
		}
		engine, err := net.Dial("tcp", strings.TrimPrefix(engines[i%len(engines)], "http://"))
		if err != nil {
			return err
		}
		go copyBytes(engine, client)
		go copyBytes(client, engine)
	}
}

// copyBytes hides the sockets' types from io.Copy, whose splicing costs more than copying for writes as small as tokens.
func copyBytes(to, from net.Conn) {
	_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from}) // The other side sees the end either way.
	to.Close()
}
