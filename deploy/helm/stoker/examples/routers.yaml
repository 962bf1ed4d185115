# Routers before engines that you already run. Clients then call the Service stoker, on port 8080.
pods:
  selector: app=vllm
