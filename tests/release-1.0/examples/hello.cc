// Run `hello server 127.0.0.1:7000`, then `hello client 127.0.0.1:7000`.
#include <towline/towline.h>

#include <iostream>
#include <string>

static towline::Status Server(towline::Worker& worker, const char* address) {
  towline::Endpoint client;
  auto listener = worker.Listen(address, [&](auto request) { client = request.Accept(); });
  if (!listener.ok()) return listener.status();
  std::cout << "listening on " << listener->host_port() << '\n' << std::flush;
  std::string text(100, ' ');
  auto received = worker.Receive(1, std::as_writable_bytes(std::span(text))).Wait();
  if (!received.ok()) return received.status;
  std::cout << text.substr(0, received.envelope.length) << '\n';
  return client.Close().Wait().status;
}

static towline::Status Client(towline::Worker& worker, const char* address) {
  auto server = worker.Connect(address);
  if (!server.ok()) return server.status();
  auto sent = server->Send(1, std::as_bytes(std::span(std::string_view("Hello, Towline")))).Wait();
  return sent.ok() ? server->Close().Wait().status : sent.status;  // Close confirms delivery.
}

int main(int argc, char** argv) {
  const std::string role = argc == 3 ? argv[1] : "";
  auto worker = towline::Worker::Create();
  towline::Status status(towline::Code::kInvalidArgument, "usage: hello server|client HOST:PORT");
  if (role == "server") status = worker.ok() ? Server(*worker, argv[2]) : worker.status();
  if (role == "client") status = worker.ok() ? Client(*worker, argv[2]) : worker.status();
  if (!status.ok()) std::cerr << "hello: " << status << '\n';
  return status.ok() ? 0 : 1;
}
