package object

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// requestTimeout bounds a request that no engine waits for, and a listing's wait for its next page.
	requestTimeout = 15 * time.Second
	// slowestUpload is the bytes a second that a write is allowed beyond that.
	slowestUpload = 256 << 10
	// maxPageBytes bounds one reply of a listing.
	maxPageBytes = 8 << 20
)

var (
	errGone      = errors.New("the object does not exist")
	errUnchanged = errors.New("the object has not changed")
	errSlow      = errors.New("the server does not answer in time")
	errCutOff    = errors.New("the server's reply is cut off, or is not that of S3")
)

// A bucket makes the requests, with names that are relative to its prefix. It tries each once.
// Its errors are in our own words, since a server's may quote the request and its credentials.
type bucket struct {
	Location
	client    *minio.Core
	transport *http.Transport
	search    *search
}

func openBucket(ctx context.Context, l Location) (_ *bucket, err error) {
	b := &bucket{Location: l, search: &search{ctx: ctx, Chain: credentials.Chain{Providers: providers(os.Getenv)}}}
	b.transport, err = minio.DefaultTransport(l.secure)
	if err != nil {
		return nil, err
	}
	b.transport.MaxIdleConnsPerHost = parallelReads + parallelWrites
	if path := os.Getenv("AWS_CA_BUNDLE"); path != "" && l.secure {
		pem, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("AWS_CA_BUNDLE: %w", err)
		}
		b.transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !b.transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem) {
			return nil, errors.New("AWS_CA_BUNDLE: the file holds no certificate")
		}
	}
	b.client, err = minio.NewCore(l.host, &minio.Options{Creds: credentials.New(b.search), Secure: l.secure, Region: l.region, Transport: boundedPages{b.transport}, MaxRetries: 1})
	return b, err
}

// boundedPages bounds the replies to queries, which minio-go would parse at any length. Requests for objects have no query.
type boundedPages struct{ http.RoundTripper }

func (t boundedPages) RoundTrip(request *http.Request) (*http.Response, error) {
	reply, err := t.RoundTripper.RoundTrip(request)
	if err == nil && request.URL.RawQuery != "" {
		reply.Body = http.MaxBytesReader(nil, reply.Body, maxPageBytes)
	}
	return reply, err
}

// A download is an object that is being read.
type download struct {
	io.ReadCloser
	size int64
	tag  string
}

// get returns errUnchanged if the object has the tag, which may be empty.
func (b *bucket) get(ctx context.Context, name, tag string) (download, error) {
	var options minio.GetObjectOptions
	if tag != "" {
		_ = options.SetMatchETagExcept(tag) // It fails only for an empty one.
	}
	body, info, _, err := b.client.GetObject(ctx, b.bucket, b.prefix+name, options)
	return download{body, info.Size, info.ETag}, b.explain(err)
}

func (b *bucket) put(ctx context.Context, name string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout+time.Duration(len(data)/slowestUpload)*time.Second)
	defer cancel()
	// Readers check the object's own checksums, which cost far less than SHA-256.
	_, err := b.client.PutObject(ctx, b.bucket, b.prefix+name, bytes.NewReader(data), int64(len(data)), "", "", minio.PutObjectOptions{DisableContentSha256: true})
	return b.explain(err)
}

func (b *bucket) remove(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return b.explain(b.client.RemoveObject(ctx, b.bucket, b.prefix+name, minio.RemoveObjectOptions{}))
}

// A listed object has its name within the folder.
type listed struct {
	name     string
	modified time.Time
}

// list yields the objects in a folder, and asks for so many at a time. An error comes last.
func (b *bucket) list(ctx context.Context, folder string, page int) iter.Seq2[listed, error] {
	return func(yield func(listed, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stalled := time.AfterFunc(requestTimeout, cancel)
		defer stalled.Stop()
		for info := range b.client.ListObjectsIter(ctx, b.bucket, minio.ListObjectsOptions{Prefix: b.prefix + folder, Recursive: true, MaxKeys: page}) {
			stalled.Reset(requestTimeout)
			if !yield(listed{strings.TrimPrefix(info.Key, b.prefix+folder), info.LastModified}, b.explain(info.Err)) || info.Err != nil {
				return
			}
		}
		if ctx.Err() != nil {
			yield(listed{}, errSlow)
		}
	}
}

// These match what S3's own codes and regions look like, and no key does.
var (
	plainCode   = regexp.MustCompile(`^X?([A-Z][a-z]{1,15}){1,7}$`)
	plainRegion = regexp.MustCompile(`^[a-z]{2}(-[a-z]{1,12}){1,2}-\d$`)
)

func (b *bucket) explain(err error) error {
	if err == nil {
		return nil
	}
	if reply, ok := errors.AsType[minio.ErrorResponse](err); ok {
		return b.explainReply(reply)
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the server's certificate is not trusted, which AWS_CA_BUNDLE may mend: %w", untrusted.Err)
	}
	failure, network := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
		return errSlow
	case errors.Is(err, http.ErrSchemeMismatch):
		return errors.New("the server does not speak TLS: write http:// in the URL")
	case network:
		return fmt.Errorf("the server cannot be reached: %w", failure)
	}
	return errCutOff
}

func (b *bucket) explainReply(reply minio.ErrorResponse) error {
	status := fmt.Sprint("HTTP ", reply.StatusCode)
	if plainCode.MatchString(reply.Code) {
		status += " " + reply.Code
	}
	switch {
	case reply.Code == minio.NoSuchBucket:
		return errors.New("the bucket does not exist: create it")
	case reply.StatusCode == http.StatusNotFound:
		return errGone
	case reply.StatusCode == http.StatusNotModified:
		return errUnchanged
	case b.region != "" && reply.Region != b.region && plainRegion.MatchString(reply.Region):
		return fmt.Errorf("the bucket is in the region %s (%s): set AWS_REGION", reply.Region, status)
	case reply.StatusCode != http.StatusForbidden && reply.StatusCode != http.StatusUnauthorized:
		return fmt.Errorf("the server answers %s", status)
	case b.search.unsigned.Load():
		b.search.refused.Store(true)
		return fmt.Errorf("the server refuses access (%s), and no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", status)
	}
	return fmt.Errorf("the server refuses access (%s): check the credentials, and that they may list, get and put objects", status)
}
