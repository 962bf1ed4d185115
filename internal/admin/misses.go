package admin

func (a admin) missRoutes() []resource { return nil }
