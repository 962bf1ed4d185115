package object

import (
	"cmp"
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// searchTimeout bounds a search for credentials, which minio-go lets outlive the request that began it.
	searchTimeout = 10 * time.Second
	// After a search has found nothing, requests go unsigned until searchPause has passed and the server has refused one.
	searchPause = 30 * time.Second
)

// providers lists where credentials may be, in the order of AWS's own tools.
func providers(getenv func(string) string) []credentials.Provider {
	list := []credentials.Provider{new(credentials.EnvAWS), new(credentials.FileAWSCredentials)}
	role := cmp.Or(getenv("AWS_WEB_IDENTITY_TOKEN_FILE"), getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"), getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI"))
	if role != "" || !strings.EqualFold(getenv("AWS_EC2_METADATA_DISABLED"), "true") {
		list = append(list, new(credentials.IAM))
	}
	return list
}

// A search is a chain of providers that remembers having found nothing. A plain
// one would ask the metadata service before each request to a server that needs no keys.
type search struct {
	credentials.Chain
	ctx               context.Context
	searched          time.Time
	unsigned, refused atomic.Bool
}

func (s *search) RetrieveWithCredContext(given *credentials.CredContext) (credentials.Value, error) {
	ctx, cancel := context.WithTimeout(s.ctx, searchTimeout)
	defer cancel()
	bounded := *given
	bounded.Context = ctx
	value, err := s.Chain.RetrieveWithCredContext(&bounded)
	s.searched = time.Now()
	s.unsigned.Store(value.SignerType.IsAnonymous())
	s.refused.Store(false)
	return value, err
}

func (s *search) IsExpired() bool {
	if s.unsigned.Load() {
		return s.refused.Load() && time.Since(s.searched) > searchPause
	}
	return s.Chain.IsExpired()
}
