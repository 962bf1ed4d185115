package kubetest

// These are the fields of Kubernetes' objects that the stand-ins and the tests read.

// Meta is an object's metadata.
type Meta struct {
	Name, Namespace, UID       string
	Labels, Annotations        map[string]string
	DeletionGracePeriodSeconds *int
}

// A Pod is one that the node can run.
type Pod struct {
	Metadata Meta
	Spec     PodSpec
	Status   struct {
		PodIP      string
		Conditions []struct{ Type, Status string }
	}
}

// Serving reports whether the pod is ready, and is not being deleted.
func (p Pod) Serving() bool {
	for _, condition := range p.Status.Conditions {
		if condition.Type == "Ready" {
			return condition.Status == "True" && p.Metadata.DeletionGracePeriodSeconds == nil
		}
	}
	return false
}

// A PodSpec's init containers must all be sidecars.
type PodSpec struct {
	NodeName, ServiceAccountName string
	InitContainers, Containers   []Container
	Volumes                      []volume
}

// A Container is part of a PodSpec.
type Container struct {
	Name, Image   string
	Command, Args []string
	Env           []variable
	Ports         []struct {
		Name          string
		ContainerPort int
	}
	VolumeMounts []struct {
		Name, MountPath string
		ReadOnly        bool
	}
	StartupProbe, ReadinessProbe, LivenessProbe *probe
	Lifecycle                                   struct {
		PreStop struct{ Sleep struct{ Seconds int } }
	}
	SecurityContext struct{ ReadOnlyRootFilesystem bool }
}

// Port returns the number of a port that is given by its number or its name, or 0.
func (c Container) Port(port any) int {
	for _, declared := range c.Ports {
		if declared.Name == port {
			return declared.ContainerPort
		}
	}
	number, _ := port.(float64)
	return int(number)
}

type variable struct {
	Name, Value string
	ValueFrom   struct {
		FieldRef     *struct{ FieldPath string }
		SecretKeyRef *struct {
			Name, Key string
			Optional  bool
		}
	}
}

type probe struct {
	HTTPGet struct {
		Path string
		Port any
	}
	PeriodSeconds, TimeoutSeconds, FailureThreshold int
}

// A volume of any other kind is an empty folder.
type volume struct {
	Name   string
	Secret *struct {
		SecretName string
		Items      []struct{ Key, Path string }
	}
	ConfigMap *struct{ Name string }
	Projected *struct{} // The only one is the service account's.
}

// List returns the objects at a path.
func List[T any](c *Cluster, path string) ([]T, error) {
	var list struct{ Items []T }
	err := c.Call("GET", path, nil, &list)
	return list.Items, err
}

func (c *Cluster) secret(namespace, name string) (map[string][]byte, error) {
	var secret struct{ Data map[string][]byte }
	err := c.Call("GET", "/api/v1/namespaces/"+namespace+"/secrets/"+name, nil, &secret)
	return secret.Data, err
}
