package admin

func (a admin) dashboardRoutes() []resource { return nil }
