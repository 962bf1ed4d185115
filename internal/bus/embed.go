package bus

import (
	"crypto/tls"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

const startTimeout = 30 * time.Second

// embed starts a server that binds the one address and keeps nothing on disk.
// It returns the options with which this process connects to it.
func (b *Bus) embed(listen string, secure *tls.Config) (*server.Server, []nats.Option, error) {
	address, err := parseAddress(listen, "nats")
	if err != nil {
		return nil, nil, err
	}
	options := &server.Options{
		Host: address.Hostname(), NoSigs: true, NoSystemAccount: true,
		MaxPayload: MaxMessage, TLSConfig: secure, TLSVerify: secure != nil && secure.ClientCAs != nil,
	}
	options.Port, _ = strconv.Atoi(address.Port())
	if options.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	var join []nats.Option
	if password, ok := address.User.Password(); ok {
		options.Username, options.Password = address.User.Username(), password
		if options.Username == "" || password == "" {
			return nil, nil, errors.New("the user or the password is empty")
		}
		join = append(join, nats.UserInfo(options.Username, password))
	} else if address.User != nil {
		options.Authorization = address.User.Username()
		if options.Authorization == "" {
			return nil, nil, errors.New("the token before the @ is empty")
		}
		join = append(join, nats.Token(options.Authorization))
	}
	s, err := server.NewServer(options)
	if err != nil {
		return nil, nil, err
	}
	logger := &serverLog{bus: b, fatal: make(chan error, 1)}
	s.SetLogger(logger, false, false)
	s.Start()
	select {
	case err = <-logger.fatal:
	default:
		if !s.ReadyForConnections(startTimeout) {
			err = errors.New("the server did not start")
		}
	}
	if err != nil {
		s.Shutdown()
		return nil, nil, err
	}
	return s, append(join, nats.InProcessServer(s)), nil
}

// serverLog passes on what an operator should see of the server's log.
type serverLog struct {
	bus   *Bus
	fatal chan error
}

func (l *serverLog) Noticef(string, ...any) {}
func (l *serverLog) Debugf(string, ...any)  {}
func (l *serverLog) Tracef(string, ...any)  {}

func (l *serverLog) Warnf(format string, v ...any) {
	l.bus.log.Debug("bus server", "message", fmt.Sprintf(format, v...))
}

// Errorf is called several times a second for each client with a wrong password.
func (l *serverLog) Errorf(format string, v ...any) {
	l.bus.warn("bus server", "error", fmt.Sprintf(format, v...))
}

func (l *serverLog) Fatalf(format string, v ...any) {
	select {
	case l.fatal <- fmt.Errorf(format, v...):
	default:
	}
}
