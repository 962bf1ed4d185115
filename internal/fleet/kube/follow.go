package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// maxObjects bounds what one follower keeps, as the fleet's own limit does its workers.
	maxObjects = 16384
	// pageSize bounds the whole objects in memory at once. Each takes about 100 kB until it is cut down.
	pageSize = 50
	// callTimeout bounds each call but a watch.
	callTimeout = 30 * time.Second
)

// backoff spaces the tries after a failure. The library's would leave a deleted pod unseen for up to a minute.
var backoff = wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Jitter: 1, Steps: math.MaxInt, Cap: 3 * time.Second}

var errTooMany = fmt.Errorf("more than %d match", maxObjects)

// A follower keeps a T for each of the objects that a query selects. While it cannot read them, those that it has stay.
type follower[T any] struct {
	resource dynamic.ResourceInterface
	// labels and fields are the query's selectors.
	labels, fields string
	// read takes from an object the few fields that are needed.
	read    func(*unstructured.Unstructured) (*T, error)
	changed chan<- struct{}

	mu                sync.Mutex
	objects           map[string]*T // By name. It is nil until the first list.
	listErr, watchErr error
}

// latest returns the objects, or nil if there has been no list, and an error if they may be out of date.
func (f *follower[T]) latest() (map[string]*T, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.objects), cmp.Or(f.listErr, f.watchErr)
}

func (f *follower[T]) run(ctx context.Context) {
	calls := &cache.ListWatch{ListWithContextFunc: f.list, WatchFuncWithContext: f.watch}
	options := cache.ReflectorOptions{Name: "stoker", Backoff: new(backoff)}
	cache.NewReflectorWithOptions(listFirst{calls}, &unstructured.Unstructured{}, f, options).RunWithContext(ctx)
}

// listFirst stops the reflector from asking a watch for the first list, which a cluster with an old etcd cannot give.
type listFirst struct{ *cache.ListWatch }

func (listFirst) IsWatchListSemanticsUnSupported() bool { return true }

// An item is an object of a list, cut down.
type item[T any] struct {
	runtime.Unknown
	name  string
	value *T
}

// list asks for the latest version, as the server's cache may be behind and gives no pages.
func (f *follower[T]) list(ctx context.Context, options metav1.ListOptions) (_ runtime.Object, err error) {
	defer func() {
		if err != nil && !apierrors.IsResourceExpired(err) {
			f.change(func() { f.listErr = err })
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	page, err := f.resource.List(ctx, metav1.ListOptions{LabelSelector: f.labels, FieldSelector: f.fields, Limit: pageSize, Continue: options.Continue})
	if err != nil {
		return nil, err
	}
	list := &internalversion.List{ListMeta: metav1.ListMeta{ResourceVersion: page.GetResourceVersion(), Continue: page.GetContinue()}}
	for i := range page.Items {
		value, err := f.read(&page.Items[i])
		if err != nil {
			return nil, err
		}
		list.Items = append(list.Items, &item[T]{name: page.Items[i].GetName(), value: value})
	}
	return list, nil
}

func (f *follower[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.LabelSelector, options.FieldSelector = f.labels, f.fields
	events, err := f.resource.Watch(ctx, options)
	if !apierrors.IsResourceExpired(err) { // That only asks for a new list.
		f.change(func() { f.watchErr = err })
	}
	return events, err
}

// decode fills a struct with those of an object's fields that it has.
func decode(object *unstructured.Unstructured, fields any) error {
	text, err := object.MarshalJSON()
	if err == nil {
		err = json.Unmarshal(text, fields)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", object.GetKind(), object.GetName(), err)
	}
	return nil
}

func (f *follower[T]) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
	pause.Wake(f.changed)
}

// The rest makes it a cache.ReflectorStore.

func (f *follower[T]) Replace(items []any, _ string) error {
	if len(items) > maxObjects {
		f.change(func() { f.listErr = errTooMany })
		return errTooMany
	}
	objects := make(map[string]*T, len(items))
	for _, listed := range items {
		objects[listed.(*item[T]).name] = listed.(*item[T]).value
	}
	f.change(func() { f.objects, f.listErr = objects, nil })
	return nil
}

func (f *follower[T]) Update(event any) error {
	object := event.(*unstructured.Unstructured)
	value, err := f.read(object)
	f.change(func() {
		switch name := object.GetName(); {
		case err != nil:
			f.listErr = err
		case f.objects[name] == nil && len(f.objects) == maxObjects:
			f.listErr = errTooMany
		default:
			f.objects[name] = value
		}
	})
	return err
}

func (f *follower[T]) Add(event any) error { return f.Update(event) }

func (f *follower[T]) Delete(event any) error {
	f.change(func() { delete(f.objects, event.(*unstructured.Unstructured).GetName()) })
	return nil
}

func (f *follower[T]) Resync() error { return nil }
