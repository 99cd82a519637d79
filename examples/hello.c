// Build it with `cc hello.c $(pkg-config --cflags --libs towline) -o hello`.
// Run `hello server 127.0.0.1:7000`, then `hello client 127.0.0.1:7000`.
#include <stdio.h>
#include <string.h>
#include <towline/towline_c.h>

static void accept_first(void* context, towline_connection_request* request) {
  towline_endpoint** client = (towline_endpoint**)context;
  if (*client == NULL) towline_connection_request_accept(request, client);
  towline_connection_request_free(request);
}

static towline_code run_server(towline_worker* worker, const char* address,
                               towline_endpoint** client) {
  towline_listener* listener = NULL;
  towline_code code =
      towline_worker_listen(worker, address, accept_first, (void*)client, &listener);
  if (code != TOWLINE_OK) return code;
  char text[100];
  towline_listener_host_port(listener, text, sizeof text);
  printf("listening on %s\n", text);
  fflush(stdout);

  towline_completion received = TOWLINE_INIT(received);
  code = towline_request_finish(
      towline_worker_receive(worker, 1, TOWLINE_EXACT_TAG, text, sizeof text), &received);
  if (code == TOWLINE_OK) printf("%.*s\n", (int)received.length, text);
  towline_listener_free(listener);
  return code;
}

static towline_code run_client(towline_worker* worker, const char* address,
                               towline_endpoint** server) {
  const char* text = "Hello, Towline";
  const towline_code code = towline_worker_connect(worker, address, NULL, server);
  if (code != TOWLINE_OK) return code;
  return towline_request_finish(towline_endpoint_send(*server, 1, text, strlen(text), NULL), NULL);
}

int main(int argc, char** argv) {
  const bool serves = argc == 3 && strcmp(argv[1], "server") == 0;
  if (!serves && (argc != 3 || strcmp(argv[1], "client") != 0)) {
    fputs("usage: hello server|client HOST:PORT\n", stderr);
    return 1;
  }
  towline_worker* worker = NULL;
  towline_endpoint* peer = NULL;
  towline_code code = towline_worker_create(NULL, &worker);
  if (code == TOWLINE_OK) code = (serves ? run_server : run_client)(worker, argv[2], &peer);
  // The close confirms delivery.
  if (code == TOWLINE_OK) code = towline_request_finish(towline_endpoint_close(peer), NULL);
  if (code != TOWLINE_OK) fprintf(stderr, "hello: %s\n", towline_last_message());
  towline_endpoint_free(peer);
  towline_worker_free(worker);
  return code == TOWLINE_OK ? 0 : 1;
}
