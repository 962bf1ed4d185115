package object

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// maxPrefix leaves room for our own part in a name of 1,024 bytes.
const maxPrefix = 900

// A Location is a prefix in a bucket. It holds no credentials.
type Location struct {
	secure               bool
	host, bucket, region string
	prefix               string // Empty, or ending in a slash.
}

func (l Location) String() string {
	scheme := "http"
	if l.secure {
		scheme = "https"
	}
	return strings.TrimSuffix(scheme+"://"+l.host+"/"+l.bucket+"/"+l.prefix, "/")
}

// amazonBucketHost matches the addresses that AWS's console shows, such as name.s3.eu-west-1.amazonaws.com.
var amazonBucketHost = regexp.MustCompile(`^(.+)\.(s3(?:[.-][a-z0-9.-]+)?\.amazonaws\.com(?:\.cn)?)$`)

var errForm = errors.New("want s3://BUCKET/PREFIX or http(s)://HOST:PORT/BUCKET/PREFIX, where the prefix is optional")

// ParseLocation reads a URL, and AWS's variables for the endpoint and the region.
// Its errors quote none of them, since a mistaken one may hold a secret.
func ParseLocation(text string, getenv func(string) string) (Location, error) {
	u, err := parseURL(text)
	if err != nil {
		return Location{}, err
	}
	l, path := Location{secure: u.Scheme == "https", host: u.Host}, strings.Trim(u.Path, "/")
	if match := amazonBucketHost.FindStringSubmatch(u.Host); u.Scheme == "s3" {
		if u.Port() != "" {
			return Location{}, errors.New("s3:// takes a bucket, not a server: write http(s)://HOST:PORT/BUCKET/PREFIX")
		}
		variable := "AWS_ENDPOINT_URL_S3"
		if getenv(variable) == "" {
			variable = "AWS_ENDPOINT_URL"
		}
		endpoint, err := parseURL(cmp.Or(getenv(variable), "https://s3.amazonaws.com"))
		if err != nil || endpoint.Scheme == "s3" || strings.Trim(endpoint.Path, "/") != "" {
			return Location{}, fmt.Errorf("%s must be http(s)://HOST or http(s)://HOST:PORT", variable)
		}
		l.secure, l.host, l.bucket = endpoint.Scheme == "https", endpoint.Host, u.Host
	} else if match != nil && !strings.Contains(u.Host, ".vpce.") {
		l.bucket, l.host = match[1], match[2]
	} else {
		l.bucket, path, _ = strings.Cut(path, "/")
	}
	if path != "" {
		l.prefix = path + "/"
	}
	l.region = cmp.Or(s3utils.GetRegionFromURL(url.URL{Host: l.host}), getenv("AWS_REGION"), getenv("AWS_DEFAULT_REGION"))

	// Servers differ in what they make of these.
	odd := func(part string) bool { return part == "" || part == "." || part == ".." }
	switch {
	case l.bucket == "":
		return Location{}, fmt.Errorf("the URL names no bucket: %w", errForm)
	case s3utils.CheckValidBucketName(l.bucket) != nil:
		return Location{}, errors.New("a bucket's name has 3 to 63 letters, digits, dots and hyphens, and is not an IP address")
	case len(path) > maxPrefix || s3utils.CheckValidObjectNamePrefix(path) != nil:
		return Location{}, fmt.Errorf("the prefix must be at most %d bytes of UTF-8", maxPrefix)
	case path != "" && slices.ContainsFunc(strings.Split(path, "/"), odd):
		return Location{}, errors.New(`the prefix must have no "//", and no part that is "." or ".."`)
	}
	return l, nil
}

func parseURL(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	switch {
	case strings.Contains(text, "@") && (err != nil || u.User != nil || u.Scheme == "s3" && strings.Contains(u.Host, ":")):
		return nil, errors.New("the URL must hold no keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case err != nil || u.Hostname() == "" || !slices.Contains([]string{"s3", "http", "https"}, u.Scheme):
		return nil, errForm
	case strings.ContainsAny(text, "?#"):
		return nil, errors.New("the URL takes no ? or #: set AWS_REGION or AWS_ENDPOINT_URL")
	}
	if port, err := strconv.ParseUint(cmp.Or(u.Port(), "1"), 10, 16); err != nil || port == 0 {
		return nil, errors.New("the port must be from 1 to 65535")
	}
	return u, nil
}
