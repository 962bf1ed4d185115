package admin

func (a admin) openAPIRoutes() []resource { return nil }
