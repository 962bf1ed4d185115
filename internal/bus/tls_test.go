package bus_test

import (
	"testing"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestCertificatesAreRenewedWithoutARestart(t *testing.T) {
	ca := accesstest.NewCA(t)
	unsigned, signed := accesstest.NewCA(t), ca.Issue(t, "node")
	config := bus.Config{Listen: "127.0.0.1:0", CA: accesstest.File(t, ca.Cert), Cert: accesstest.File(t, unsigned.Cert), Key: accesstest.File(t, unsigned.Key)}
	host, _ := open(t, config)
	serveEcho(t, host)
	config.Listen, config.URL = "", host.URL()
	guest, log := open(t, config)
	testenv.Await(t, "a refusal", func() bool { return log.count("unreachable") > 0 })
	accesstest.Write(t, config.Cert, signed.Cert)
	accesstest.Write(t, config.Key, signed.Key)
	testenv.Await(t, "both ends to present the new pair", echoes(t, guest))
}
